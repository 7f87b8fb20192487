# Nothing in classic_space.yml beat the Zoo's values with a decaying rate, so this is wider.
include_defaults: true
use_sde: [true, false]
policy_kwargs.log_std_init: {low: -2.0, high: 0.5}
gamma: {low: 0.88, high: 0.98, log: complement}
batch_size: [64, 128, 256]

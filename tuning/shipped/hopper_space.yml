learning_rate: {low: 3.0e-4, high: 1.0e-3, log: true}
gamma: {low: 0.992, high: 0.998, log: complement}
gae_lambda: {low: 0.92, high: 0.98, log: complement}
rollout_size: [2048, 4096]
batch_size: [128, 256]
n_epochs: {low: 5, high: 12, log: true}
policy_kwargs.log_std_init: {low: -0.5, high: 0.0}
policy_kwargs.activation_fn: [nn.Tanh, nn.ReLU]
clip_range: {low: 0.15, high: 0.3}

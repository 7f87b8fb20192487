# The Zoo's gamma, network and number of envs stay. The rate decays, since the base's does.
learning_rate: {low: 2.0e-4, high: 3.0e-3, log: true}
gae_lambda: {low: 0.85, high: 0.99, log: complement}
rollout_size: [512, 1024, 2048, 4096]
batch_size: [64, 128, 256]
n_epochs: {low: 4, high: 20, log: true}
clip_range: {low: 0.1, high: 0.4, when: {objective: clip}}
objective_kwargs.kl_coef: {low: 0.3, high: 10.0, log: true, when: {objective: fixed_kl}}
objective_kwargs.desired_kl: {low: 0.003, high: 0.05, log: true, when: {objective: adaptive_kl}}

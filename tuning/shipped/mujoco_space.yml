# Narrow, since a trial takes a million steps.
learning_rate: {low: 1.5e-4, high: 1.0e-3, log: true}
gamma: {low: 0.97, high: 0.997, log: complement}
gae_lambda: {low: 0.85, high: 0.97, log: complement}
rollout_size: [1024, 2048, 4096]
batch_size: [64, 128, 256]
n_epochs: {low: 5, high: 20, log: true}
policy_kwargs.log_std_init: {low: -2.0, high: -0.5}
policy_kwargs.net_arch: [[64, 64], [128, 128]]
policy_kwargs.activation_fn: [nn.Tanh, nn.ReLU]
objective: [clip, adaptive_kl]
clip_range: {low: 0.1, high: 0.3, when: {objective: clip}}
objective_kwargs.desired_kl: {low: 0.01, high: 0.05, log: true, when: {objective: adaptive_kl}}

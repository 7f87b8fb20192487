# The default search space. Its dearest corner costs some tens of times its cheapest, not hundreds.
learning_rate: {low: 5.0e-5, high: 3.0e-3, log: true}
gamma: {low: 0.85, high: 0.999, log: complement}
gae_lambda: {low: 0.7, high: 0.99, log: complement}
rollout_size: [256, 512, 1024, 2048, 4096]
batch_size: [32, 64, 128, 256]
n_epochs: {low: 3, high: 20, log: true}
ent_coef: {low: 1.0e-5, high: 0.03, log: true}
max_grad_norm: {low: 0.3, high: 5.0, log: true}

policy_kwargs.net_arch: {choices: [[64, 64], [128, 128]], when: {policy: [MlpPolicy, MultiInputPolicy]}}
policy_kwargs.activation_fn: {choices: [nn.Tanh, nn.ReLU], when: {policy: [MlpPolicy, MultiInputPolicy]}}

clip_range: {low: 0.1, high: 0.4, when: {objective: [clip, clip_kl, dual_clip]}}
objective_kwargs.kl_coef: {low: 0.1, high: 10.0, log: true, when: {objective: [fixed_kl, reverse_kl, clip_kl]}}
objective_kwargs.desired_kl: {low: 0.002, high: 0.05, log: true, when: {objective: adaptive_kl}}
objective_kwargs.max_ratio: {low: 1.5, high: 10.0, log: true, when: {objective: dual_clip}}
objective_kwargs.clip_low: {low: 0.1, high: 0.4, when: {objective: asymmetric_clip}}
objective_kwargs.clip_high: {low: 0.1, high: 0.6, when: {objective: asymmetric_clip}}
objective_kwargs.epsilon: {low: 0.05, high: 0.5, log: true, when: {objective: spo}}
extensions.kl_adaptive_lr.desired_kl: {low: 0.002, high: 0.05, log: true, when: {extensions: kl_adaptive_lr}}
extensions.averaged_reference.tau: {low: 0.1, high: 1.0, when: {extensions: averaged_reference}}
clip_range_vf: {low: 0.1, high: 100.0, log: true, when: {value_clipping: [clamp, max]}}

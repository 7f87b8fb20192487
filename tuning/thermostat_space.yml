objective: [clip, adaptive_kl]
learning_rate: {low: 1e-4, high: 1e-2, log: true}
gamma: {low: 0.5, high: 0.99, log: complement}
rollout_size: [256, 1024]
policy_kwargs.net_arch: [[16], [64, 64]]
clip_range: {low: 0.1, high: 0.4, when: {objective: clip}}
objective_kwargs.desired_kl: {low: 0.003, high: 0.05, log: true, when: {objective: adaptive_kl}}

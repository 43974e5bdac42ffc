defaults: [cpu, _self_]
devices: 2

defaults: [cuda1, _self_]
devices: 8

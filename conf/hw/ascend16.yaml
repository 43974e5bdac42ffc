defaults: [ascend8, _self_]
devices: 16

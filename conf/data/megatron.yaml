# A prefix of .bin and .idx files in data.train, or [weight,prefix,...].
source: megatron
split: [949, 50, 1]
eval: split

# A prefix of .bin and .idx files in data.train, or [weight,prefix,...].
source: megatron
eval: split
# Megatron's shares. With another data.eval, or none, all of data.train is trained on.
split: ${if_equal:${data.eval},split,[949,50,1],null}

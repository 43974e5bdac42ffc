# Your function, in reward.function.
name: python

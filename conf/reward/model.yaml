# A sequence classifier, in reward.path.
name: model

# An OpenRLHF reward server, in reward.url.
name: http

# Your own Dataset, in data.dataset.
source: custom

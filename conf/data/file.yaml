# A file, folder, glob or hub id in data.train, and optionally in data.eval.
source: file
eval: ${if_equal:${data.split},null,null,split}

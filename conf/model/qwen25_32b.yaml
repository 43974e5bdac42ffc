path: Qwen/Qwen2.5-32B

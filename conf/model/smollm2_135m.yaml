# As the default, it yields to the base that model.lora.init names.
path: ${unset:HuggingFaceTB/SmolLM2-135M-Instruct}

# Moments in 8 bits, through bitsandbytes.
name: adamw_8bit

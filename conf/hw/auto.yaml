# Each node takes all the devices that its torch sees, with their vendor's profile; without any, the CPU's.
vendor: auto
device: auto
setup_scripts:
  - [/opt/dtk/env.sh, null]
  - [/usr/local/Ascend/ascend-toolkit/set_env.sh, /usr/local/Ascend/cann/set_env.sh, null]
  - [/usr/local/Ascend/nnal/atb/set_env.sh, null]

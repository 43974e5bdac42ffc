_target_: launchers.local.launch

name: local
_target_: launchers.local.Local

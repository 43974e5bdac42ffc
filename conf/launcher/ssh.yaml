# Give launcher.hosts or launcher.hostfile.
name: ssh
_target_: launchers.ssh.Ssh

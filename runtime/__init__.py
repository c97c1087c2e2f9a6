"""What every command needs from the machine: errors, the terminal, files, devices and weights."""

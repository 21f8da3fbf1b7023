#!/usr/bin/env bash
# On a worker: runs watch-head.sh for this head, in place of any other, now and after each reboot.
# Usage: start-watching.sh HEAD_ADDRESS
set -euo pipefail

head=${1:?usage: start-watching.sh HEAD_ADDRESS}

# A copy, since it runs as root.
sudo install -m 0755 "${0%/*}/watch-head.sh" /usr/local/sbin/sluice-watch-head
sudo tee /etc/systemd/system/sluice-watch-head.service >/dev/null <<END
[Unit]
Description=Power off when Ray's head has long been gone

[Service]
ExecStart=/usr/local/sbin/sluice-watch-head $head
Restart=on-failure

[Install]
WantedBy=multi-user.target
END
sudo systemctl daemon-reload
sudo systemctl enable sluice-watch-head
sudo systemctl restart sluice-watch-head

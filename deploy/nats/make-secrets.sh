#!/bin/sh
# Makes the server's certificate and a password for each role, in the current directory.
# Usage: make-secrets.sh HOST   (the name or address by which the others reach the server)
set -eu
host=${1:?give the name or address of the server}
for file in server.key passwords.conf; do
    if [ -e "$file" ]; then
        echo "$file is here already; remove it to start anew" >&2
        exit 1
    fi
done
case $host in
    *:*) kind=IP ;;
    *[!0-9.]*) kind=DNS ;;
    *) kind=IP ;;
esac

umask 077
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 \
    -subj /CN=cisa-nats -addext "subjectAltName=$kind:$host" -keyout server.key -out server.pem
chmod 644 server.pem
for role in sensor worker console; do
    openssl rand -hex 24 >"$role.password"
    echo "$(echo $role | tr '[:lower:]' '[:upper:]')_PASSWORD: \"$(cat "$role.password")\"" >>passwords.conf
done

# shellcheck shell=bash
# Sourced by the tools that build a package or an image. It builds the program, unless $IBTUN names
# one, and sets $ibtun, $version and the temporary directory $work.

# shellcheck source=tools/common.sh
. tools/common.sh

export summary='IP network interface over RDMA reliable connections'
export description='ibtun carries IP packets or Ethernet frames over InfiniBand, RoCE or iWARP.
It runs in userspace, and has a command line like that of ip.'

# Puts the files that each package has under the directory $1.
install_files() {
    local doc=$1/usr/share/doc/ibtun
    install -Ds "$ibtun" "$1/usr/bin/ibtun"
    install -d "$1/etc/ibtun"
    install -Dm644 -t "$1/usr/lib/systemd/system" packaging/*.service
    install -Dm644 packaging/ibtun.bash "$1/usr/share/bash-completion/completions/ibtun"
    install -Dm644 -t "$1/usr/share/man/man8" packaging/ibtun.8
    gzip -9n "$1/usr/share/man/man8/ibtun.8"
    install -Dm644 -t "$doc" README.md CHANGELOG.md
    install -Dm644 -t "$doc/docs" docs/*.md docs/*.svg
    install -Dm644 -t "$doc/examples" packaging/ibt0.toml packaging/prometheus/alerts.yml
}

# Moves the file $2 to target/$1, in place of any earlier result, and prints its new path.
publish() {
    rm -rf "target/$1"
    mkdir -p "target/$1"
    mv "$2" "target/$1"
    echo "target/$1/${2##*/}"
}

build_ibtun
version=$("$ibtun" -V | cut -d' ' -f2)
export version
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

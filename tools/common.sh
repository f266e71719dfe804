# shellcheck shell=bash
# Sourced by the other tools: installs the Debian or Ubuntu packages that they lack, and builds.

export PATH=$PATH:/usr/sbin:/sbin
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ibtun

# Runs a command as root.
as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# Installs Debian's packages. On another distribution, the user must have installed their equivalents.
need() {
    local package missing=()
    command -v apt-get >/dev/null || return 0
    for package; do installed "$package" || missing+=("$package"); done
    ((${#missing[@]})) || return 0
    echo "Installing missing packages: ${missing[*]}" >&2
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Puts a program from a package on the path. Installing these would start a server.
borrow() {
    local package=$1 program=$2 shelf=$cache/bin work libraries
    export PATH=$shelf:$PATH
    ! command -v "$program" >/dev/null || return 0
    work=$(mktemp -d)
    apt-cache show "$package" &>/dev/null || as_root apt-get update -qq >&2
    (cd "$work" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package" >&2)
    dpkg-deb --extract "$work"/*.deb "$work/files"
    mapfile -t libraries < <(dpkg-deb --field "$work"/*.deb Depends | grep -oP '(^|, )\Klib(?!js)[^ ,]+')
    need "${libraries[@]}"
    install -D -t "$shelf" "$(find "$work/files" -type f -path "*bin/$program")"
    rm -r "$work"
}

# Installs packages from conda-forge into the cache, under the name $1, and puts their programs on the
# path. This is for programs that Debian lacks.
from_conda() {
    local prefix=$cache/$1
    export PATH=$prefix/bin:$PATH
    [[ ! -e $prefix/complete ]] || return 0
    command -v micromamba >/dev/null ||
        { echo "Install micromamba, which fetches these from conda-forge: ${*:2}" >&2 && return 1; }
    echo "Installing from conda-forge: ${*:2}" >&2
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "${@:2}" >&2 &&
        touch "$prefix/complete"
}

# What the end-to-end tests and the benchmarks run.
need_to_test() {
    need jq iproute2 iputils-ping iputils-tracepath iperf3 socat ethtool tcpdump procps util-linux \
        ibverbs-providers rsync curl busybox-static systemd dpkg-dev bash-completion strace perl-base \
        nftables iptables containernetworking-plugins dnsmasq-base bridge-utils acl openssl
    borrow bird2 bird
    borrow prometheus promtool
    borrow keepalived keepalived
    borrow isc-dhcp-client dhclient
    borrow ifupdown ifup
}

need_to_build() {
    local clang=libclang-dev
    # Any version will do.
    ! compgen -G '/usr/lib/llvm-*/lib/libclang.so' >/dev/null || clang=libc6-dev
    need gcc libc6-dev pkg-config libibverbs-dev librdmacm-dev "$clang"
}

# Builds ibtun and sets $ibtun, unless $IBTUN names a program to use.
build_ibtun() {
    if [[ -n ${IBTUN:-} ]]; then
        ibtun=$(realpath -e "$IBTUN")
        return
    fi
    need_to_build
    need jq
    ibtun=$(cargo build --locked --release --message-format json-render-diagnostics |
        jq -r '.executable // empty')
    [[ -x $ibtun ]]
}

# Builds the test or benchmark that these cargo options select, and prints its path.
build_harness() {
    need_to_build
    need jq
    cargo build --locked "$@" --message-format json-render-diagnostics |
        jq -r 'select(.executable and .target.kind != ["bin"]) | .executable' | grep .
}

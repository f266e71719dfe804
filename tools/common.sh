# shellcheck shell=bash
# Sourced by the other tools: installs the Debian or Ubuntu packages that they lack, and builds.

export PATH=$PATH:/usr/sbin:/sbin

# Runs a command as root.
as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

need() {
    local package missing=()
    for package; do installed "$package" || missing+=("$package"); done
    ((${#missing[@]})) || return 0
    echo "Installing missing packages: ${missing[*]}" >&2
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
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
    need jq iproute2 iputils-ping iperf3 socat ethtool tcpdump procps util-linux \
        ibverbs-providers
    cargo build --locked --profile checked "$@" --message-format json-render-diagnostics |
        jq -r 'select(.executable and .target.kind != ["bin"]) | .executable' | grep .
}

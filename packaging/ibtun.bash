# shellcheck shell=bash
# Completion of ibtun(8) for bash.
# Generated from src/cli/help/templates/ibtun.bash and the tables of commands and settings.

# Prints the first name in the list $2 that the word $1 abbreviates. Failing that, it prints a name of
# which the word is a longer spelling, as `delete` is of `del`.
_ibtun_expand() {
    local name
    [[ -n $1 ]] || return 0
    for name in $2; do
        [[ $name != "$1"* ]] || { echo "$name"; return 0; }
    done
    for name in $2; do
        [[ $1 != "$name"* ]] || { echo "$name"; return 0; }
    done
}

_ibtun() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    local objects='link neigh peer fdb daemon doctor selftest monitor metrics config cert genkey help'
    local words=() options=() at=1
    while ((at < COMP_CWORD)) && [[ ${COMP_WORDS[at]} == -* ]]; do
        if [[ ${COMP_WORDS[at]} == -n* ]]; then
            options=(-n "${COMP_WORDS[at + 1]}")
            at=$((at + 1))
        fi
        at=$((at + 1))
    done
    ((at >= COMP_CWORD)) || words=("${COMP_WORDS[@]:at:COMP_CWORD-at}")

    local object verb verbs=''
    object=$(_ibtun_expand "${words[0]-}" "$objects")
    case $object in
        link) verbs='add ensure set del show showconf reload restart wait' ;;
        neigh) verbs='add replace del get show flush' ;;
        peer) verbs='show add del reset ping' ;;
        fdb) verbs='show flush' ;;
        metrics) verbs='listen' ;;
        config) verbs='check' ;;
        cert) verbs='init issue revoke show' ;;
    esac
    verb=$(_ibtun_expand "${words[1]-}" "$verbs")

    # What the command takes as its first argument, and as its later arguments.
    local first='' later=''
    case $object:$verb in
        link:add) later='config up local standby port fabric mode adopt mac address subnet mtu queues txring rxring receive offload merge-udp busy-poll cpus tos peer-timeout network-id discover seed peer allow key-file tls-ca tls-cert tls-key tls-crl source-check encrypt log netns'; first="" ;;
        link:ensure) later='config up local standby port fabric mode adopt mac address subnet mtu queues txring rxring receive offload merge-udp busy-poll cpus tos peer-timeout network-id discover seed peer allow key-file tls-ca tls-cert tls-key tls-crl source-check encrypt log netns'; first="" ;;
        link:set) later='up down local standby mac address subnet mtu offload merge-udp busy-poll tos peer-timeout network-id discover seed peer allow key-file tls-ca tls-cert tls-key tls-crl source-check encrypt log'; first="@links" ;;
        link:del) later=''; first="@links" ;;
        link:show) later='up'; first="@links" ;;
        link:showconf) later=''; first="@links" ;;
        link:reload) later='config'; first="@links" ;;
        link:restart) later='local standby port fabric mac address subnet mtu queues txring rxring receive offload merge-udp busy-poll cpus tos peer-timeout network-id discover seed peer allow key-file tls-ca tls-cert tls-key tls-crl source-check encrypt log'; first="@links" ;;
        link:wait) later='timeout'; first="@links" ;;
        neigh:add) later='lladdr dev'; first="$later" ;;
        neigh:replace) later='lladdr dev'; first="$later" ;;
        neigh:del) later='dev'; first="$later" ;;
        neigh:get) later='dev'; first="$later" ;;
        neigh:show) later='dev'; first="$later" ;;
        neigh:flush) later='dev'; first="$later" ;;
        peer:show) later='dev'; first="$later" ;;
        peer:add) later='dev'; first="$later" ;;
        peer:del) later='dev'; first="$later" ;;
        peer:reset) later='dev'; first="$later" ;;
        peer:ping) later='dev size'; first="$later" ;;
        fdb:show) later='dev'; first="$later" ;;
        fdb:flush) later='dev'; first="$later" ;;
        daemon:) later='config watch local standby port fabric mode adopt mac address subnet mtu queues txring rxring receive offload merge-udp busy-poll cpus tos peer-timeout network-id discover seed peer allow key-file tls-ca tls-cert tls-key tls-crl source-check encrypt log netns'; first="" ;;
        doctor:) later='dev config local address key-file tls-ca tls-cert tls-key tls-crl'; first="$later" ;;
        selftest:) later='local fabric queues txring rxring receive'; first="$later" ;;
        monitor:) later='dev'; first="$later" ;;
        metrics:) later='dev'; first="$later" ;;
        metrics:listen) later=''; first="$later" ;;
        config:check) later=''; first="@files" ;;
        cert:init) later=''; first="@files" ;;
        cert:issue) later='address ca days'; first="$later" ;;
        cert:revoke) later='ca'; first="$later" ;;
        cert:show) later=''; first="@files" ;;
        genkey:) later=''; first="$later" ;;
        help:) later=''; first="$later" ;;
    esac

    # After a keyword that takes a value, only values are offered.
    local choices=$later
    case $previous in
        dev) choices='@links' ;;
        config | ca) choices='@files' ;;
        local) choices='' ;;
        standby) choices='' ;;
        port) choices='' ;;
        fabric) choices='verbs tcp auto' ;;
        mode) choices='ip ethernet' ;;
        adopt) choices='on off' ;;
        mac) choices='' ;;
        address) choices='' ;;
        subnet) choices='' ;;
        mtu) choices='' ;;
        queues) choices='' ;;
        txring) choices='' ;;
        rxring) choices='' ;;
        receive) choices='auto shared own' ;;
        offload) choices='on off' ;;
        merge-udp) choices='on off' ;;
        busy-poll) choices='auto' ;;
        cpus) choices='' ;;
        tos) choices='' ;;
        peer-timeout) choices='' ;;
        network-id) choices='' ;;
        discover) choices='on off' ;;
        seed) choices='' ;;
        peer) choices='' ;;
        allow) choices='' ;;
        key-file) choices='@files' ;;
        tls-ca) choices='@files' ;;
        tls-cert) choices='@files' ;;
        tls-key) choices='@files' ;;
        tls-crl) choices='@files' ;;
        source-check) choices='on off' ;;
        encrypt) choices='on off' ;;
        log) choices='error warn info debug trace' ;;
    esac
    if [[ $previous == -n || $previous == -netns || $previous == netns ]]; then
        choices=$(ls /run/netns 2>/dev/null)
    elif ((${#words[@]} == 0)); then
        choices="$objects -statistics -details -json -pretty -brief -4 -6 -netns -all -Version -help"
    elif [[ $object == help ]]; then
        choices=$objects
    elif ((${#words[@]} == 1)); then
        choices="$verbs $first help"
    elif ((${#words[@]} == 2)) && [[ -n $verb ]]; then
        choices=$first
    fi

    COMPREPLY=()
    if [[ $choices == @files ]]; then
        compopt -o default
        return 0
    fi
    [[ $choices != @links ]] || choices=$(ibtun "${options[@]}" -brief link 2>/dev/null | cut -d' ' -f1)
    # compgen is not used, because it would expand shell syntax in the name of a link.
    local choice all
    read -rd '' -a all <<<"$choices" || true
    for choice in "${all[@]}"; do
        [[ $choice != "$current"* ]] || COMPREPLY+=("$(printf %q "$choice")")
    done
}

complete -F _ibtun ibtun

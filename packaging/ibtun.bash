# shellcheck shell=bash
# Completion of ibtun(8) for bash.

_ibtun() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    local words=() options=() choices='' at=1 kind=-W
    local live='local standby address subnet mtu mac offload merge-udp busy-poll tos peer-timeout network-id discover seed peer allow key-file encrypt log'
    local fixed='port fabric queues txring rxring receive cpus'
    local tested='local fabric receive queues txring rxring'
    while ((at < COMP_CWORD)) && [[ ${COMP_WORDS[at]} == -* ]]; do
        if [[ ${COMP_WORDS[at]} == -n* ]]; then
            options=(-n "${COMP_WORDS[at + 1]}")
            at=$((at + 1))
        fi
        at=$((at + 1))
    done
    ((at >= COMP_CWORD)) || words=("${COMP_WORDS[@]:at:COMP_CWORD-at}")

    case ${#words[@]}:${words[0]}:${words[1]}:$previous in
        *:-n | *:-netns | *:netns) choices=$(ls /run/netns 2>/dev/null) ;;
        0:*) choices='link neigh peer fdb daemon doctor selftest monitor metrics config genkey help
            -statistics -details -json -pretty -brief -netns -all -4 -6' ;;
        1:l*) choices='add ensure set del show showconf reload restart wait help' ;;
        1:n*) choices='add replace del get show flush help' ;;
        1:p*) choices='add del show reset ping help' ;;
        1:f*) choices='show flush help' ;;
        1:c*) choices=check ;;
        1:do*) choices='dev local help' ;;
        1:m*) choices=dev ;;
        1:s*) choices=$tested ;;
        1:da* | 2:l*:[ae]*:*) ;;
        2:l* | *:dev) kind=links ;;
        2:c* | *:config | *:key-file) kind=files ;;
        *:fabric) choices='verbs tcp auto' ;;
        *:mode) choices='ip ethernet' ;;
        *:receive) choices='auto shared own' ;;
        *:busy-poll) choices=auto ;;
        *:offload | *:merge-udp | *:discover | *:adopt) choices='on off' ;;
        *:encrypt) choices='off prefer on' ;;
        *:log) choices='error warn info debug trace' ;;
        *:n*:[ar]*:*) choices='lladdr dev' ;;
        *)
            [[ " $live $fixed " != *" $previous "* ]] || return 0
            case ${words[0]}:${words[1]} in
                l*:[ae]* | da*) choices="$fixed $live netns mode adopt config up" ;;
                l*:s | l*:se*) choices="up down $live" ;;
                l*:res*) choices="$fixed $live" ;;
                l*:w*) choices=timeout ;;
                p*:p*) choices='dev size' ;;
                [npf]*) choices=dev ;;
                s*) choices=$tested ;;
            esac
            ;;
    esac

    COMPREPLY=()
    if [[ $kind == files ]]; then
        compopt -o default
        return 0
    fi
    [[ $kind != links ]] || choices=$(ibtun "${options[@]}" -brief link 2>/dev/null | cut -d' ' -f1)
    # Not compgen, which would expand what is in a name.
    local choice all
    read -rd '' -a all <<<"$choices" || true
    for choice in "${all[@]}"; do
        [[ $choice != "$current"* ]] || COMPREPLY+=("$(printf %q "$choice")")
    done
}

complete -F _ibtun ibtun

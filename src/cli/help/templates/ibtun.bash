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
    local objects='@OBJECTS@'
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
@VERBS@
    esac
    verb=$(_ibtun_expand "${words[1]-}" "$verbs")

    # What the command takes as its first argument, and as its later arguments.
    local first='' later=''
    case $object:$verb in
@ARGUMENTS@
    esac

    # After a keyword that takes a value, only values are offered.
    local choices=$later
    case $previous in
        dev) choices='@links' ;;
        config | ca) choices='@files' ;;
@VALUES@
    esac
    if [[ $previous == -n || $previous == -netns || $previous == netns ]]; then
        choices=$(ls /run/netns 2>/dev/null)
    elif ((${#words[@]} == 0)); then
        choices="$objects @OPTIONS@"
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

# Sourced by each suite, so that it can also be run by itself.
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
[ -n "${TE_QA_READY:-}" ] || install_test_tools

# shellcheck shell=bash
# What the scripts beside this file share.

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Prints the comment at the top of the calling script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

need() {
  local program
  for program; do
    command -v "$program" >/dev/null || die "$program is not on PATH; see docs/testing.md"
  done
}

# A process's id and start time. Unlike the id alone, the pair is never reused.
# Fails for a process that has ended.
identity() {
  local stat fields
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 1
  read -ra fields <<<"${stat##*) }"
  # A zombie's other threads may still hold its files, so count them too.
  [[ ${fields[0]} != Z || ${fields[17]} -gt 1 ]] && echo "${stat%% *} ${fields[19]}"
}

# pid_of FILE: prints the id in a pid file, if that very process still runs.
pid_of() {
  local pid started
  { read -r pid started <"$1"; } 2>/dev/null || return 1
  [[ $(identity "$pid") == "$pid $started" ]] && echo "$pid"
}

# start NAME COMMAND...: runs a daemon, with NAME.pid and NAME.log in this folder.
start() {
  local name=$1
  shift
  setsid "$@" </dev/null >>"$name.log" 2>&1 &
  disown
  identity $! >"$name.pid" || true # await reports an early end
}

# stop NAME: kills that daemon and waits until it is gone.
stop() {
  local pid
  if pid=$(pid_of "$1.pid"); then
    kill -KILL "$pid"
    while pid_of "$1.pid" >/dev/null; do sleep 0.05; done
  fi
  rm -f "$1.pid"
}

# await NAME COMMAND...: repeats the command until it succeeds. If the daemon NAME
# ends first, or two minutes pass, shows the end of its log and exits.
await() {
  local name=$1 deadline=$((SECONDS + 120))
  shift
  until "$@" >/dev/null 2>&1; do
    if ! pid_of "$name.pid" >/dev/null || ((SECONDS > deadline)); then
      tail -n 15 "$name.log" >&2
      die "$name did not become ready; see $PWD/$name.log"
    fi
    sleep 0.2
  done
}

#!/usr/bin/env bash
# Set up a Windows x86-64 Python under Wine and a Linux aarch64 one under qemu, on Debian or Ubuntu for x86-64.
# Usage: setup.sh PYTHON FOLDER. It needs micromamba, and leaves FOLDER/windows and FOLDER/aarch64, which run a Python.
set -euo pipefail
python=$(realpath -s "$1") project=$(realpath "$(dirname "$0")/../..")
command -v micromamba >/dev/null || { echo "error: micromamba is not on PATH. Install it from conda-forge." >&2; exit 2; }
mkdir -p "$2" && cd "$2"

if ! { command -v wine && command -v x86_64-w64-mingw32-ld && command -v qemu-aarch64; } >/dev/null; then
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo apt-get update -q
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends \
    wine wine64 binutils-mingw-w64-x86-64 qemu-user libc6-arm64-cross
fi

# pip reads environment markers on the host, so each platform's requirements are chosen here.
requirements() {
  "$python" - "$project/pyproject.toml" "$1" "$2" <<'END'
import sys, tomllib
from packaging.requirements import Requirement
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
extras = [line for name in ("genai", "schema", "serve") for line in project["optional-dependencies"][name]]
for wanted in map(Requirement, project["dependencies"] + extras):
    fits = not wanted.marker or wanted.marker.evaluate({"sys_platform": sys.argv[2], "platform_machine": sys.argv[3]})
    if fits and wanted.name not in ("sparkport", "torch"):
        print(f"{wanted.name}{wanted.specifier}")
END
}
install() { "$python" -m pip install --quiet --no-compile --upgrade --only-binary :all: --python-version 3.11 "$@"; }

if [ ! -x windows ]; then
  rm -rf win site prefix
  micromamba create -q -y -p ./win --platform win-64 -c conda-forge python=3.11 pip
  cp -r win/lib/python3.11/site-packages/* win/Lib/site-packages && rm -r win/lib
  install --platform win_amd64 --target site $(requirements win32 AMD64) colorama pytest networkx sympy
  install --platform win_amd64 --target site --no-deps -c "$project/constraints.txt" torch
  echo "Z:$PWD/site" | tr / '\\' > win/Lib/site-packages/site.pth
  # Wine's own C and C++ runtimes lack functions that numpy and QNN call, so conda's are used.
  runtimes=ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,concrt140,vcomp140
  echo "export WINEPREFIX='$PWD/prefix' WINEDEBUG=-all KMP_AFFINITY=disabled LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe=;$runtimes=n,b'" > wine.env
  (. ./wine.env && wine wineboot -i && wine winecfg -v win10 && wineserver -w)
  # Rust's standard library, in pydantic and tokenizers, takes its random numbers from a library that Wine 8 lacks.
  printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > prng.def
  x86_64-w64-mingw32-ld -shared -e 0 prng.def -o prefix/drive_c/windows/system32/bcryptprimitives.dll
  printf '#!/bin/sh\n. %q/wine.env\nexec wine %q/win/python.exe "$@"\n' "$PWD" "$PWD" > windows && chmod +x windows
fi

if [ ! -x aarch64 ]; then
  rm -rf arm root
  micromamba create -q -y -p ./arm --platform linux-aarch64 -c conda-forge python=3.11
  install --target arm/lib/python3.11/site-packages $(requirements linux aarch64) \
    --platform=manylinux_2_{17..36}_aarch64 --platform=manylinux2014_aarch64
  mkdir -p root/proc root/dev && cp -a /usr/aarch64-linux-gnu/lib root
  cp -L arm/lib/lib{stdc++.so.6,gcc_s.so.1} root/lib
  # onnxruntime crashes on the host's own cpuinfo.
  printf 'processor\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n' \
    $(seq 0 $(($(nproc) - 1))) > root/proc/cpuinfo
  # With -0 this script is sys.executable, so that workers start under qemu too.
  printf '#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L %q/root -0 "$0" %q/arm/bin/python3.11 "$@"\n' "$PWD" "$PWD" > arm/bin/run
  printf '#!/bin/sh\nexec %q/arm/bin/run "$@"\n' "$PWD" > aarch64 && chmod +x arm/bin/run aarch64
fi

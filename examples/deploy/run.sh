#!/bin/sh
# Exports a kernel, and calls it from C and from C++. Run it in this folder.
set -e
python=${PYTHON:-python}
"$python" export.py

config="$python -m tvm_ffi.config"
ffi="-L$($config --libdir) -Wl,-rpath,$($config --libdir) -ltvm_ffi"
headers="-I$($config --includedir) -I$($config --dlpack-includedir)"

cc $headers linked.c ./matmul.so $ffi -o linked
./linked
c++ -std=c++17 $headers loaded.cc $ffi -o loaded
./loaded

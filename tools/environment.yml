# Everything that builds and tests Lockstep. `./dev` creates it outside the checkout.
name: lockstep
channels: [conda-forge, nodefaults]
dependencies:
  # Build. Bazel 7.7.1 is the newest release that reads a WORKSPACE without downloading rules.
  - bazel=7.7.1
  - gxx_linux-64=14.4.0
  - sysroot_linux-64=2.28
  - patchelf=0.17.2
  # Libraries.
  - aws-sdk-cpp=1.11.833
  - cli11=2.7.2
  - libabseil=20260107.1
  - libgrpc=1.78.1
  - libhwy=1.4.0
  - libmicrohttpd=1.0.10
  - libprotobuf=6.33.5
  - libsqlite=3.53.4
  - nlohmann_json=3.12.0
  - onednn=3.12.1=omp*
  - prometheus-cpp=1.3.0
  - yaml-cpp=0.8.0
  # Tests.
  - gmock=1.17.0
  - gtest=1.17.0
  - numpy=2.5.4
  - pytest=9.1.1
  - python=3.12.15
  - safetensors=0.8.0

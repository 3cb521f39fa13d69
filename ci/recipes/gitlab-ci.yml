# Copy this to .gitlab-ci.yml. Set the variable KERNELGATE_SOURCE to what pip installs kernelgate from.
kernelgate:
  image: registry.example.com/kernels:latest # yours: torch, Triton, git and a C compiler
  tags: [gpu]
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0" # for the merge base
    TRITON_CACHE_DIR: $CI_PROJECT_DIR/.kernelgate/triton
  cache:
    key: kernelgate
    paths: [.kernelgate/triton]
    when: always
  before_script:
    - pip install "$KERNELGATE_SOURCE"
  script:
    - kernelgate gate --base "${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}"
  artifacts:
    when: always
    paths: [.kernelgate/gate]
    reports:
      junit: .kernelgate/gate/junit.xml

# On top of compose.yaml, for a machine with no NVIDIA card.
services:
  expertd:
    build:
      target: cpu
    deploy: !reset null

apiVersion: v2
name: kvrelay
description: An LLM serving cluster that runs prefill and decode on different nodes
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for a preStop hook that sleeps

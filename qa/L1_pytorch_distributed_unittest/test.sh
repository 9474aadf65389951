#!/usr/bin/env bash
source "$(dirname "$0")/../suite.sh"
on_each_device tests/distributed

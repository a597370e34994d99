# What the Debian package and the RPM have in common: their metadata and their files. The `build`
# script of each format sources it, with its own arguments:
#
#   build DIRECTORY [OUTPUT_DIRECTORY]     DIRECTORY holds trunkline and its two libraries
#
# PACKAGE_RELEASE numbers a rebuild of one version, and MAINTAINER names the packager.
# shellcheck shell=bash disable=SC2034

umask 022
build_directory=$(realpath "${1:?name the directory that holds trunkline}")
output_directory=$(realpath "${2:-$build_directory}")
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
root=$work_directory/root
trunkline=$build_directory/trunkline

version=$("$trunkline" --version | cut -d' ' -f2)
maintainer=${MAINTAINER:-Trunkline maintainers <root@localhost>}
license="MIT OR Apache-2.0"
summary="Communication service for HPC clusters"
description='One service on each node carries the messages of all of its jobs, over RDMA
or TCP. MPI programs use it unchanged, through "trunkline exec".'
config_file=/etc/trunkline/trunkline.toml
# A line of the packages' scripts. The user stays after a removal, as it owns the cluster key.
create_user='getent passwd trunkline >/dev/null || useradd --system --user-group --no-create-home --home-dir /nonexistent --shell /usr/sbin/nologin trunkline'

# Writes what a command prints to a file of the package.
generate_file() {
  "${@:2}" | install -D -m 644 /dev/stdin "$root$1"
}

print_settings_page() {
  printf '%s\n' '.TH trunkline.toml 5' '.SH NAME' 'trunkline.toml \- the settings of trunkline serve' \
    '.SH DESCRIPTION' "$config_file is TOML with no sections." \
    'These are its settings, each with its default.' .PP .nf
  "$trunkline" config --sample | sed -E 's/^#+ ?//; s/\\/\\e/g; s/^/\\\&/'
}

# Fills $root. The arguments are the paths on which distributions disagree.
stage_files() {
  local unit_directory=$1 zsh_directory=$2 license_file=$3 share=$root/usr/share file

  install -D -s "$trunkline" "$root/usr/bin/trunkline"
  install -D -s -m 644 -t "$root/usr/lib/trunkline" "$build_directory"/libtrunkline_{fi,preload}.so
  install -t "$root/usr/lib/trunkline" deploy/package/check-upgrade
  install -D -m 644 -t "$root$unit_directory" deploy/systemd/trunkline.service
  install -D -m 644 -t "$share/doc/trunkline" docs/*.md
  install -D -m 644 -t "$share/trunkline" deploy/{grafana/*,prometheus/{alerts,prometheus}.yml}
  install -D -m 644 -t "$share/trunkline/proto/trunkline/v1" proto/trunkline/v1/*.proto
  for file in deploy/slurm/*; do
    case ${file##*/} in
      *.*) install -m 644 -t "$share/trunkline" "$file" ;;
      *) install "$file" "$root/usr/lib/trunkline/slurm-${file##*/}" ;;
    esac
  done

  generate_file "$license_file" cat LICENSE-MIT LICENSE-APACHE
  generate_file "$config_file" "$trunkline" config --sample
  generate_file /usr/share/bash-completion/completions/trunkline "$trunkline" completions bash
  generate_file "$zsh_directory/_trunkline" "$trunkline" completions zsh
  generate_file /usr/share/fish/vendor_completions.d/trunkline.fish "$trunkline" completions fish
  generate_file /usr/share/man/man5/trunkline.toml.5 print_settings_page
  mkdir "$share/man/man1"
  "$trunkline" man-pages "$share/man/man1"
  gzip -9n "$share"/man/man?/*
}

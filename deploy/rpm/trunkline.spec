# `build` defines the package_* macros from ../package/description.sh, and stages the files.

# The files are stripped and compressed already, and the two libraries are private plug-ins.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global __provides_exclude_from ^/usr/lib/trunkline/

Name: trunkline
Version: %{package_version}
Release: %{package_release}%{?dist}
Summary: %{package_summary}
License: %{package_license}
Packager: %{package_maintainer}
Requires: util-linux
Requires(post): /usr/sbin/useradd
Recommends: libibverbs rdma-core
Suggests: openssh-clients

%description
%{package_description}

%install
cp -a "%{package_root}/." "%{buildroot}"
# rpm finds the dependencies only of executable files.
chmod 755 "%{buildroot}"/usr/lib/trunkline/*.so

%post
%{package_create_user}
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
fi
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
  systemctl --quiet preset trunkline.service || :
fi

# In an upgrade this runs after the new files are in place. It restarts the service because it is
# the only later script whose failure makes rpm fail.
%preun
if [ "$1" = 0 ]; then
  systemctl --quiet disable trunkline.service || :
  [ ! -d /run/systemd/system ] || systemctl stop trunkline.service || :
elif [ -d /run/systemd/system ]; then
  if ! /usr/lib/trunkline/check-upgrade; then
    echo "trunkline: then finish the upgrade with: rpm -e %{name}-%{version}-%{release}" >&2
    exit 1
  fi
  systemctl try-restart trunkline.service
fi

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
fi

%files
%defattr(-,root,root)
%dir /etc/trunkline
%config(noreplace) %{package_config_file}
/usr/bin/trunkline
/usr/lib/trunkline
/usr/lib/systemd/system/trunkline.service
/usr/share/trunkline
/usr/share/bash-completion/completions/trunkline
/usr/share/fish/vendor_completions.d/trunkline.fish
/usr/share/zsh/site-functions/_trunkline
%doc /usr/share/doc/trunkline
%doc /usr/share/man/man?/*
%license /usr/share/licenses/trunkline

# src/pack.rs defines the braid_* macros, and lays out the files. They may be for another architecture.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _buildhost braid

Name: braid
Version: %{braid_version}
Release: 1
Summary: %{braid_summary}
License: Apache-2.0
AutoReqProv: no
Requires: glibc >= %{braid_glibc}
Suggests: libibverbs

%description
%{braid_description}

%install
cp -a "%{_topdir}/files/." "%{buildroot}"

%files
/usr/bin/braid
/usr/lib64/libnccl-*-braid.so
%doc /usr/share/doc/braid

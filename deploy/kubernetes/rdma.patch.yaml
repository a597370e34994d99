# Gives the service the node's RDMA adapters:
#   kubectl patch daemonset trunkline --patch-file rdma.patch.yaml
# Only a privileged container may open a host's device files. With an RDMA device plugin, request
# its resource in daemonset.yaml instead. In both cases the container runtime's systemd unit needs
# LimitMEMLOCK=infinity, as the service's user has no capabilities.
spec:
  template:
    spec:
      containers:
        - name: trunkline
          securityContext: {privileged: true, allowPrivilegeEscalation: true}
          volumeMounts:
            - {name: adapters, mountPath: /dev/infiniband}
      volumes:
        - name: adapters
          hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}

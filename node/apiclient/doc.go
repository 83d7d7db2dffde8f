// Package apiclient connects a node to its API server, with the kubelet's
// kubeconfig files and certificate directory.
//
//	api, err := apiclient.New(nodeName, apiclient.Options{Kubeconfig: path, CertDir: dir})
//	go api.Run(ctx)
//	core, err := corev1.NewForConfig(api.Config())
//
// All clients made from [Client.Config] speak protobuf and share connections,
// and each has a rate limit of its own. Nothing here waits for the API server,
// which may be one of the node's own static pods.
//
// # Certificates
//
// With a bootstrap kubeconfig and no valid credentials, [Client.Run] asks for a
// client certificate (TLS bootstrap), and requests wait until it is issued. With
// rotation it also renews the certificate at 70 to 90 percent of its life, and
// falls back to the bootstrap credentials should it expire. A new certificate
// closes all connections, since each keeps the identity that it began with.
//
// The files are the kubelet's, which kubeadm looks for: the certificate and key
// are in kubelet-client-current.pem in the certificate directory, and the
// kubeconfig that bootstrap writes points there.
package apiclient

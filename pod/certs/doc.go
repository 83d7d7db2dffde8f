// Package certs provides the certificates of projected volumes: the trust anchors of a
// clusterTrustBundle, and the key and chain of a podCertificate.
//
//	certificates, err := certs.New(restConfig, beat.Node, certs.Options{Wake: control.Wake})
//	volumes, err := volume.New(volume.Options{Certificates: certificates})
//
// A [Manager] has no Run method. Its goroutines and watches begin with the first call for a
// pod and end with [Manager.Forget], so a node whose pods ask for neither has none.
//
// # API versions
//
// The newest of v1, v1beta1 and v1alpha1 that the API server has is found by discovery, and
// found again after any failure. While it has none, the pods wait.
//
// # Trust bundles
//
// A file has each certificate once, and nothing else. Their order differs from pod to pod,
// so that no program comes to rely on it.
//
// # Pod certificates
//
// Each source of a volume gets a key, and a PodCertificateRequest for it. At the time that the
// signer names, plus up to five minutes, it gets a new key and request. The old certificate
// stays until the new one has been issued.
//
// A request that the signer denies or fails is made anew after ten minutes, and one that
// vanishes at once. Keys are kept only in memory and in the volume, so a new agent has all
// certificates issued again.
package certs

package certs

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	certificates "k8s.io/api/certificates/v1beta1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
)

// bundleWatch follows the cluster's trust bundles. The manager's lock guards its fields.
type bundleWatch struct {
	stop func()
	// answered is closed when the first list has succeeded or failed.
	answered chan struct{}
	pods     sets.Set[types.UID]
	// all is nil until a list has succeeded, and failure says why.
	all     []certificates.ClusterTrustBundle
	failure error
}

// TrustAnchors returns the content of a clusterTrustBundle's file. It is empty for an
// optional one that selects nothing.
func (m *Manager) TrustAnchors(ctx context.Context, pod *v1.Pod, projection *v1.ClusterTrustBundleProjection) ([]byte, error) {
	all, err := m.bundlesFor(ctx, pod.UID)
	if err != nil {
		return nil, fmt.Errorf("while listing ClusterTrustBundles: %w", err)
	}
	selects, err := selectorOf(projection)
	if err != nil {
		return nil, err
	}
	var selected int
	// The hashes put the certificates in an order that is the pod's own, and the same for every agent.
	byHash := map[string]string{}
	for i := range all {
		if !selects(&all[i]) {
			continue
		}
		selected++
		for _, der := range decodeCertificates(all[i].Spec.TrustBundle) {
			hash := sha256.Sum256([]byte(string(pod.UID) + der))
			byHash[string(hash[:])] = der
		}
	}
	if selected == 0 && !ptr.Deref(projection.Optional, false) {
		return nil, noneSelected(projection)
	}
	var anchors []string
	for _, hash := range slices.Sorted(maps.Keys(byHash)) {
		anchors = append(anchors, byHash[hash])
	}
	return encodeCertificates(anchors), nil
}

// selectorOf returns a test of the bundles that a projection wants.
func selectorOf(projection *v1.ClusterTrustBundleProjection) (selects func(*certificates.ClusterTrustBundle) bool, err error) {
	if name := projection.Name; name != nil {
		return func(bundle *certificates.ClusterTrustBundle) bool { return bundle.Name == *name }, nil
	}
	if projection.SignerName == nil {
		return nil, errors.New("clusterTrustBundle needs a name or a signerName")
	}
	selector, err := metav1.LabelSelectorAsSelector(projection.LabelSelector)
	if err != nil {
		return nil, fmt.Errorf("clusterTrustBundle.labelSelector: %w", err)
	}
	signer := *projection.SignerName
	selects = func(bundle *certificates.ClusterTrustBundle) bool {
		return bundle.Spec.SignerName == signer && selector.Matches(labels.Set(bundle.Labels))
	}
	return selects, nil
}

// noneSelected says, in the kubelet's words, that a projection has no bundle.
func noneSelected(projection *v1.ClusterTrustBundleProjection) error {
	if projection.Name != nil {
		return fmt.Errorf("while getting ClusterTrustBundle: clustertrustbundle.certificates.k8s.io %q not found", *projection.Name)
	}
	return fmt.Errorf("combination of signerName and labelSelector matched zero ClusterTrustBundles (signerName %q)", *projection.SignerName)
}

// bundlesFor returns all the bundles, which are read-only, and tells the pod of changes from now on.
func (m *Manager) bundlesFor(ctx context.Context, pod types.UID) (all []certificates.ClusterTrustBundle, err error) {
	var w *bundleWatch
	m.change(func() {
		if m.bundles == nil {
			m.bundles = m.watchBundles(ctx)
		}
		w = m.bundles
		w.pods.Insert(pod)
	})
	select {
	case <-w.answered:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	m.change(func() {
		all = w.all
		if all == nil {
			err = w.failure
		}
	})
	return all, err
}

func (m *Manager) watchBundles(ctx context.Context) *bundleWatch {
	w := &bundleWatch{answered: make(chan struct{}), pods: sets.New[types.UID]()}
	answered := sync.OnceFunc(func() { close(w.answered) })
	tell := func(all []certificates.ClusterTrustBundle, err error) {
		var pods []types.UID
		m.change(func() {
			// Pods that wait for the first answer are about to read it.
			if wasRead := w.all != nil || w.failure != nil; wasRead && err == nil {
				pods = w.pods.UnsortedList()
			}
			if err == nil {
				w.all = all
			} else {
				w.failure = err
			}
		})
		answered()
		m.notify(pods...)
	}
	w.stop = start(ctx, func(ctx context.Context) {
		follow(ctx, &collection{api: m.api, resource: "clustertrustbundles"}, "", tell)
	})
	return w
}

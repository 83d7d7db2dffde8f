package image

import (
	"context"
	"slices"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// mayUse reports whether a pod may use an image that is on the node without
// pulling it. It writes nothing to disk, and asks no registry or plugin.
func (m *Manager) mayUse(ctx context.Context, r *request, found *runtimeapi.Image) bool {
	if m.opts.Verification == NeverVerify {
		return true
	}
	// A container that was given the image restarts whether or not the API server answers.
	if m.usage.isHeld(r.pod.UID, r.holder(), found.GetId()) {
		return true
	}
	if err := m.records.load(ctx); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Failed to read the image pull records", "image", r.name.written)
		return false
	}

	// An image can be in several repositories, and access to one gives none to the
	// others. A pod that names it otherwise, as by its ID, needs access to any one.
	image := newLocalImage(found)
	repositories := []string{r.name.repository}
	pulls := m.records.pullsOf(image.id)
	if image.isIn(r.name.repository) {
		pulls = slices.DeleteFunc(pulls, func(p recordedPull) bool { return p.name.repository != r.name.repository })
	} else {
		repositories = append([]string{noRepository}, image.repositories...)
	}

	if slices.ContainsFunc(pulls, func(p recordedPull) bool { return p.credentials.NodePodsAccessible }) {
		return true
	}
	if slices.ContainsFunc(repositories, func(repository string) bool { return m.isExempt(image, repository) }) {
		return true
	}
	return slices.ContainsFunc(pulls, func(p recordedPull) bool {
		return m.hasSecretOf(ctx, r.pod, image.id, p) || m.hasServiceAccountOf(ctx, r, p)
	})
}

// isExempt reports whether the policy opens the image, in that repository, to all pods.
func (m *Manager) isExempt(image localImage, repository string) bool {
	switch m.opts.Verification {
	case NeverVerifyPreloadedImages:
		return m.records.isPreloaded(image, repository)
	case NeverVerifyAllowlistedImages:
		return m.allowlist.has(repository) && m.records.isPreloaded(image, repository)
	default:
		return false
	}
}

// hasSecretOf reports whether one of the pod's Secrets has the credentials of a
// recorded pull, or is the Secret that had them before it was rotated.
func (m *Manager) hasSecretOf(ctx context.Context, pod *v1.Pod, id string, pull recordedPull) bool {
	recorded := pull.credentials.KubernetesSecrets
	if len(recorded) == 0 {
		return false
	}
	// A Secret that can't be read is reported by the pull that follows.
	ring, _, _ := m.keychain.readSecrets(ctx, pod)
	for _, c := range ring.lookUp(pull.name.repository) {
		secret := c.owner.Secret
		if slices.Contains(recorded, secret) {
			return true
		}
		if slices.ContainsFunc(recorded, func(other pullSecret) bool { return secretsMatch(secret, other) }) {
			m.records.addMatch(id, pull.name, secret)
			return true
		}
	}
	return false
}

func secretsMatch(a, b pullSecret) bool {
	if a.CredentialHash == b.CredentialHash {
		return true
	}
	return a.UID == b.UID && a.Namespace == b.Namespace && a.Name == b.Name
}

// hasServiceAccountOf reports whether the pod's service account made a recorded
// pull, through a plugin that would still be asked on its behalf.
func (m *Manager) hasServiceAccountOf(ctx context.Context, r *request, pull recordedPull) bool {
	pod, recorded := r.pod, pull.credentials.KubernetesServiceAccounts
	// Only the API server knows the account's UID, and is asked only if the name is right.
	if !slices.ContainsFunc(recorded, func(account pullServiceAccount) bool {
		return account.Namespace == pod.Namespace && account.Name == pod.Spec.ServiceAccountName
	}) {
		return false
	}
	if m.maySkipPull(r) {
		return true
	}
	return slices.ContainsFunc(m.keychain.plugins, func(p *plugin) bool {
		if !p.matches(pull.name.repository) {
			return false
		}
		ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
		defer cancel()
		// An account that can't be read is reported by the pull that follows.
		who, _, _ := p.identify(ctx, pod)
		return who.account != nil && slices.Contains(recorded, who.owner().ServiceAccount)
	})
}

package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/event"
)

// legacyConfigName is the name of a Docker config that has the old format.
const legacyConfigName = ".dockercfg"

// DockerConfigFiles returns the places where the kubelet looks for the node's Docker
// config, given its root directory: config.json there, in the working directory, in
// ~/.docker and in /.docker; then .dockercfg there, in the working directory, ~ and /.
func DockerConfigFiles(rootDir string) []string {
	homes := []string{"/"}
	if home, err := os.UserHomeDir(); err == nil {
		homes = []string{home, "/"}
	}
	current := []string{filepath.Join(rootDir, "config.json"), "config.json"}
	legacy := []string{filepath.Join(rootDir, legacyConfigName), legacyConfigName}
	for _, home := range homes {
		current = append(current, filepath.Join(home, ".docker", "config.json"))
		legacy = append(legacy, filepath.Join(home, legacyConfigName))
	}
	return append(current, legacy...)
}

// keychain is all the sources of credentials.
type keychain struct {
	secrets  Secrets
	files    []string
	plugins  []*plugin
	recorder nodekit.EventRecorder
}

// credentials yields what to try for a repository, at least one and each once. A
// source is consulted only when those before it have not sufficed, and one that
// fails is reported and passed over. The pod is nil for a pull of the node's own.
func (k *keychain) credentials(ctx context.Context, pod *v1.Pod, repository string) iter.Seq[credential] {
	sources := []func() (keyring, error){
		func() (keyring, error) { return k.podKeyring(ctx, pod) },
		func() (keyring, error) { return k.nodeKeyring(ctx, repository) },
	}
	for _, p := range k.plugins {
		sources = append(sources, func() (keyring, error) { return p.keyring(ctx, pod, repository) })
	}
	return func(yield func(credential) bool) {
		tried := map[credential]bool{}
		for _, source := range sources {
			ring, err := source()
			if err != nil && ctx.Err() == nil {
				logr.FromContextOrDiscard(ctx).Error(err, "Failed to get credentials for a pull", "repository", repository)
			}
			for _, c := range ring.lookUp(repository) {
				if !tried[c.shown()] && !yield(c) {
					return
				}
				tried[c.shown()] = true
			}
		}
		if len(tried) == 0 {
			yield(credential{})
		}
	}
}

// podKeyring is readSecrets for a pull, with an event for the Secrets that failed.
func (k *keychain) podKeyring(ctx context.Context, pod *v1.Pod) (keyring, error) {
	if pod == nil {
		return nil, nil
	}
	ring, failed, err := k.readSecrets(ctx, pod)
	if len(failed) > 0 && ctx.Err() == nil {
		event.Pod(k.recorder, pod).Warningf("FailedToRetrieveImagePullSecret",
			"Unable to retrieve some image pull secrets (%s); attempting to pull the image may not succeed.", strings.Join(failed, ", "))
	}
	return ring, err
}

// readSecrets returns the credentials in a pod's imagePullSecrets, beside the names
// and the errors of those that could not be read whole.
func (k *keychain) readSecrets(ctx context.Context, pod *v1.Pod) (ring keyring, failed []string, err error) {
	var errs []error
	for _, ref := range pod.Spec.ImagePullSecrets {
		if ref.Name == "" {
			continue // The API server allows it.
		}
		entries, err := k.secretKeyring(ctx, pod.Namespace, ref.Name)
		ring = append(ring, entries...)
		if err != nil {
			failed = append(failed, ref.Name)
			errs = append(errs, fmt.Errorf("secret %s/%s: %w", pod.Namespace, ref.Name, err))
		}
	}
	return ring, failed, errors.Join(errs...)
}

func (k *keychain) secretKeyring(ctx context.Context, namespace, name string) (keyring, error) {
	if k.secrets == nil {
		return nil, errors.New("this node reads no secrets")
	}
	secret, err := k.secrets.GetSecret(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	ring, err := parseSecret(secret)
	for i := range ring {
		c := &ring[i].credential
		c.owner.Secret = pullSecret{UID: string(secret.UID), Namespace: namespace, Name: name, CredentialHash: c.hash()}
	}
	return ring, err
}

func parseSecret(secret *v1.Secret) (keyring, error) {
	switch secret.Type {
	case v1.SecretTypeDockerConfigJson:
		return parseDockerConfig(secret.Data[v1.DockerConfigJsonKey], false)
	case v1.SecretTypeDockercfg:
		return parseDockerConfig(secret.Data[v1.DockerConfigKey], true)
	default:
		return nil, fmt.Errorf("its type is %s, not %s", secret.Type, v1.SecretTypeDockerConfigJson)
	}
}

// nodeKeyring returns the credentials in the node's Docker config, after the one from
// the helper that it names for the repository.
func (k *keychain) nodeKeyring(ctx context.Context, repository string) (keyring, error) {
	config, err := k.readNodeConfig()
	h, found := config.helpers.choose(repository)
	if !found {
		return config.logins, err
	}
	ring, helperErr := h.keyring(ctx)
	return append(ring, config.logins...), errors.Join(err, helperErr)
}

// nodeConfig is the node's own Docker config. Unlike a pod's Secret, it may name programs.
type nodeConfig struct {
	logins  keyring
	helpers helperConfig
}

// readNodeConfig reads the first usable file. Its error tells of those passed over.
func (k *keychain) readNodeConfig() (nodeConfig, error) {
	var errs []error
	for _, file := range k.files {
		var config nodeConfig
		data, err := os.ReadFile(file)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err == nil {
			config, err = parseNodeConfig(data, filepath.Base(file) == legacyConfigName)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", file, err))
		}
		if err == nil || len(config.logins) > 0 || !config.helpers.isEmpty() {
			return config, errors.Join(errs...)
		}
	}
	return nodeConfig{}, errors.Join(errs...)
}

// parseNodeConfig returns what is sound beside an error for the rest.
func parseNodeConfig(data []byte, legacy bool) (config nodeConfig, err error) {
	config.logins, err = parseDockerConfig(data, legacy)
	if legacy {
		return config, err
	}
	helpersErr := decodeDockerJSON(data, &config.helpers)
	return config, cmp.Or(err, helpersErr)
}

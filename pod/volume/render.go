package volume

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/downward"
	"github.com/nodekit/nodekit/internal/fsgroup"
)

// renderer turns one source into files.
type renderer struct {
	opts     *Options
	pod      *v1.Pod
	volume   *v1.Volume
	defaults *v1.ProjectedVolumeSource
	files    files
}

// render adds the files of the volume's source with that index.
func (r renderer) render(ctx context.Context, index int) error {
	switch source := r.defaults.Sources[index]; {
	case source.ConfigMap != nil:
		return r.renderConfigMap(ctx, source.ConfigMap)
	case source.Secret != nil:
		return r.renderSecret(ctx, source.Secret)
	case source.DownwardAPI != nil:
		return r.renderDownwardAPI(source.DownwardAPI.Items)
	case source.ServiceAccountToken != nil:
		return r.renderToken(ctx, source.ServiceAccountToken)
	case source.ClusterTrustBundle != nil:
		return r.renderTrustBundle(ctx, source.ClusterTrustBundle)
	case source.PodCertificate != nil:
		return r.renderCertificate(ctx, source.PodCertificate, index)
	default:
		return nil
	}
}

// add adds a file. A nil mode or user means the volume's default.
func (r renderer) add(name string, content []byte, mode *int32, user *int64) {
	r.files[name] = file{
		content: content,
		mode:    fs.FileMode(ptr.Deref(cmp.Or(mode, r.defaults.DefaultMode), v1.ProjectedVolumeSourceDefaultMode)).Perm(),
		user:    int(ptr.Deref(cmp.Or(user, r.defaults.DefaultUser), noID)),
	}
}

func (r renderer) renderConfigMap(ctx context.Context, source *v1.ConfigMapProjection) error {
	optional := ptr.Deref(source.Optional, false)
	found, err := r.opts.Objects.GetConfigMap(ctx, r.pod.Namespace, source.Name)
	if err != nil {
		return unlessOptional(err, optional)
	}
	data := make(map[string][]byte, len(found.Data)+len(found.BinaryData))
	maps.Copy(data, found.BinaryData)
	for key, value := range found.Data {
		data[key] = []byte(value)
	}
	return r.addKeys(data, source.Items, optional, "configmap references non-existent config key")
}

func (r renderer) renderSecret(ctx context.Context, source *v1.SecretProjection) error {
	optional := ptr.Deref(source.Optional, false)
	found, err := r.opts.Objects.GetSecret(ctx, r.pod.Namespace, source.Name)
	if err != nil {
		return unlessOptional(err, optional)
	}
	return r.addKeys(found.Data, source.Items, optional, "references non-existent secret key")
}

func unlessOptional(err error, optional bool) error {
	if optional && apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) {
		return nil
	}
	return err
}

func (r renderer) addKeys(data map[string][]byte, items []v1.KeyToPath, optional bool, ifMissing string) error {
	if len(items) == 0 {
		for key, content := range data {
			r.add(key, content, nil, nil)
		}
	}
	for _, item := range items {
		if content, ok := data[item.Key]; ok {
			r.add(item.Path, content, item.Mode, item.User)
		} else if !optional {
			return fmt.Errorf("%s: %s", ifMissing, item.Key)
		}
	}
	return nil
}

func (r renderer) renderDownwardAPI(items []v1.DownwardAPIVolumeFile) error {
	for _, item := range items {
		var value string
		var err error
		switch {
		case item.FieldRef != nil:
			value, err = downward.Field(r.pod, item.FieldRef.FieldPath)
		case item.ResourceFieldRef != nil:
			value, err = downward.Resource(r.pod, nil, item.ResourceFieldRef, r.opts.Node().Status.Allocatable)
		}
		if err != nil {
			return fmt.Errorf("item %q: %w", item.Path, err)
		}
		r.add(item.Path, []byte(value), item.Mode, item.User)
	}
	return nil
}

// addPrivate adds a file, and keeps it from other users if it knows who will read it.
func (r renderer) addPrivate(name string, content []byte, user *int64) {
	user = cmp.Or(user, r.defaults.DefaultUser, new(int64(commonUser(r.pod))))
	var mode *int32
	if *user != noID || fsgroup.Of(r.pod) != noID {
		mode = new(int32(0o600))
	}
	r.add(name, content, mode, user)
}

func (r renderer) renderToken(ctx context.Context, source *v1.ServiceAccountTokenProjection) error {
	token, err := r.opts.Tokens.Token(ctx, r.pod, source)
	if err != nil {
		return err
	}
	r.addPrivate(source.Path, []byte(token), source.User)
	return nil
}

func (r renderer) renderTrustBundle(ctx context.Context, source *v1.ClusterTrustBundleProjection) error {
	anchors, err := r.opts.Certificates.TrustAnchors(ctx, r.pod, source)
	if err != nil {
		return err
	}
	r.addPrivate(source.Path, anchors, source.User)
	return nil
}

func (r renderer) renderCertificate(ctx context.Context, source *v1.PodCertificateProjection, index int) error {
	key, chain, err := r.opts.Certificates.Credentials(ctx, r.pod, r.volume, index)
	if err != nil {
		return err
	}
	for _, file := range []struct {
		path    string
		content []byte
	}{
		{source.CredentialBundlePath, slices.Concat(key, chain)},
		{source.KeyPath, key},
		{source.CertificateChainPath, chain},
	} {
		if file.path != "" {
			r.addPrivate(file.path, file.content, source.User)
		}
	}
	return nil
}

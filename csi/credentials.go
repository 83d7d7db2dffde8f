package csi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"unicode/utf8"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/nodeauth"
)

const tokensKey = contextPrefix + "serviceAccount.tokens"

// errBlankAnswer is for a proxy's "{}", which client-go takes for an empty object or list.
var errBlankAnswer = errors.New("the API server's answer is blank")

// get reads an object that the node may read only because one of its pods needs it.
func get[T metav1.Object](ctx context.Context, read func(context.Context, string, metav1.GetOptions) (T, error), name string) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	object, err := nodeauth.Retry(ctx, apierrors.IsForbidden, func() (T, error) { return read(ctx, name, metav1.GetOptions{}) })
	if err == nil && object.GetName() != name {
		err = errBlankAnswer
	}
	return object, err
}

// readSecret returns a Secret's present data, or nil if ref is.
func (m *Manager) readSecret(ctx context.Context, ref *v1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := get(ctx, m.core.Secrets(ref.Namespace).Get, ref.Name)
	if err != nil {
		return nil, fmt.Errorf("reading Secret %s/%s: %w", ref.Namespace, ref.Name, err)
	}
	data := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		if !utf8.Valid(value) {
			return nil, fmt.Errorf("key %q of Secret %s/%s is not UTF-8, which CSI requires", key, ref.Namespace, ref.Name)
		}
		data[key] = string(value)
	}
	return data, nil
}

// addCredentials adds the volume's Secret and the pod's tokens to a request, and returns their values.
func (m *Manager) addCredentials(ctx context.Context, request *csiapi.NodePublishVolumeRequest, j job) (confidential []string, err error) {
	if request.Secrets, err = m.readSecret(ctx, j.source.publishSecret); err != nil {
		return nil, err
	}
	confidential = valuesOf(request.Secrets)
	wanted := j.driver.spec.TokenRequests
	if len(wanted) == 0 || j.source.isBlock() {
		return confidential, nil
	}
	if m.opts.Tokens == nil {
		return nil, fmt.Errorf("the CSIDriver %s has spec.tokenRequests, which is not supported on this node", j.driver.name)
	}

	tokens := map[string]authenticationv1.TokenRequestStatus{}
	for _, r := range wanted {
		token, err := m.opts.Tokens.Issue(ctx, j.source.pod, &v1.ServiceAccountTokenProjection{Audience: r.Audience, ExpirationSeconds: r.ExpirationSeconds})
		if err != nil {
			return nil, err
		}
		tokens[r.Audience] = token
		confidential = append(confidential, token.Token)
	}
	encoded, err := json.Marshal(tokens)
	if err != nil {
		return nil, err
	}
	if !ptr.Deref(j.driver.spec.ServiceAccountTokenInSecrets, false) {
		request.VolumeContext[tokensKey] = string(encoded)
		return confidential, nil
	}
	if request.Secrets == nil {
		request.Secrets = map[string]string{}
	}
	request.Secrets[tokensKey] = string(encoded)
	return confidential, nil
}

func valuesOf(secrets map[string]string) []string { return slices.Collect(maps.Values(secrets)) }

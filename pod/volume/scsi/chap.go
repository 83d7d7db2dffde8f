package scsi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/nodeauth"
	"github.com/nodekit/nodekit/internal/redact"
)

// maxCredentialLength is what iscsiadm stores. It would cut a longer one short.
const maxCredentialLength = 255

const chapMethod = "CHAP"

// chap has the settings for the two logins to a portal. The zero value leaves iscsid.conf's.
type chap struct{ discovery, session []setting }

func readCHAP(ctx context.Context, client corev1.SecretsGetter, source *v1.ISCSIPersistentVolumeSource, podNamespace string) (c chap, _ error) {
	switch {
	case !source.DiscoveryCHAPAuth && !source.SessionCHAPAuth:
		return c, nil
	case source.SecretRef == nil:
		return c, errors.New("CHAP needs an iscsi.secretRef")
	case client == nil:
		return c, errors.New("iscsi.secretRef is not supported on this node")
	}
	namespace, name := cmp.Or(source.SecretRef.Namespace, podNamespace), source.SecretRef.Name
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	secret, err := nodeauth.Retry(ctx, apierrors.IsForbidden, func() (*v1.Secret, error) {
		return client.Secrets(namespace).Get(ctx, name, metav1.GetOptions{})
	})
	if err == nil && source.DiscoveryCHAPAuth {
		c.discovery, err = chapSettings(secret, "discovery.sendtargets.auth.")
	}
	if err == nil && source.SessionCHAPAuth {
		c.session, err = chapSettings(secret, "node.session.auth.")
	}
	if err != nil {
		return chap{}, fmt.Errorf("iscsi.secretRef %s/%s: %w", namespace, name, err)
	}
	return c, nil
}

// chapSettings takes only the credentials from a Secret, whose keys are iscsiadm's.
func chapSettings(secret *v1.Secret, prefix string) ([]setting, error) {
	settings := []setting{{prefix + "authmethod", chapMethod}}
	for _, name := range []string{"username", "password", "username_in", "password_in"} {
		key := prefix + name
		// A Secret that is made from a file often has its byte order mark and final newline.
		value := strings.TrimRight(strings.TrimPrefix(string(secret.Data[key]), "\ufeff"), "\r\n")
		switch {
		case strings.ContainsFunc(value, unicode.IsControl):
			// A newline would add a setting to iscsiadm's file.
			return nil, fmt.Errorf("%s has a control character", key)
		case len(value) > maxCredentialLength:
			return nil, fmt.Errorf("%s is longer than %d bytes", key, maxCredentialLength)
		case value != "":
			settings = append(settings, setting{key, value})
		}
	}
	return settings, nil
}

// redact returns an error with the same text but for the credentials, and no cause that has them.
func (c chap) redact(err error) error {
	var credentials []string
	for _, s := range slices.Concat(c.discovery, c.session) {
		if s.value != chapMethod {
			credentials = append(credentials, s.value)
		}
	}
	return errors.New(redact.Message(err.Error(), credentials))
}

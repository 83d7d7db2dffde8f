package image

import (
	"context"
	"errors"
	"fmt"
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/internal/nodeauth"
)

// identity is the service account on whose behalf a plugin is asked. The zero value
// is the node itself.
type identity struct {
	pod     *v1.Pod
	account *v1.ServiceAccount
	// annotations are those of the account that the plugin asked to see.
	annotations map[string]string
}

func (who identity) cacheKey() string {
	if who.account == nil {
		return ""
	}
	return fmt.Sprintf("%s/%s/%s/%q", who.account.Namespace, who.account.Name, who.account.UID, who.annotations) // Maps print sorted.
}

// owner says whose the credentials are that a plugin gives for this identity.
func (who identity) owner() owner {
	if who.account == nil {
		return owner{}
	}
	return owner{ServiceAccount: pullServiceAccount{
		UID: string(who.account.UID), Namespace: who.pod.Namespace, Name: who.pod.Spec.ServiceAccountName,
	}}
}

// identify reports false if the plugin is not to be asked for this pod: an account
// opts in to a plugin by having its required annotations.
func (p *plugin) identify(ctx context.Context, pod *v1.Pod) (who identity, applies bool, err error) {
	attributes := p.TokenAttributes
	switch {
	case attributes == nil:
		return identity{}, true, nil
	case pod == nil || pod.Spec.ServiceAccountName == "":
		return identity{}, !*attributes.RequireServiceAccount, nil
	case p.accounts == nil:
		return identity{}, false, errors.New("it needs a token, and this node reads no service accounts")
	}
	account, err := nodeauth.Retry(ctx, apierrors.IsForbidden, func() (*v1.ServiceAccount, error) {
		return p.accounts.ServiceAccounts(pod.Namespace).Get(ctx, pod.Spec.ServiceAccountName, metav1.GetOptions{})
	})
	if err != nil {
		return identity{}, false, err
	}
	who = identity{pod, account, map[string]string{}}
	required := attributes.RequiredServiceAccountAnnotationKeys
	for i, key := range slices.Concat(required, attributes.OptionalServiceAccountAnnotationKeys) {
		if value, ok := account.Annotations[key]; ok {
			who.annotations[key] = value
		} else if i < len(required) {
			return identity{}, false, nil
		}
	}
	return who, true, nil
}

// token returns a token that is bound to the pod, or "" for the node itself.
func (p *plugin) token(ctx context.Context, who identity) (string, error) {
	if who.account == nil {
		return "", nil
	}
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		Audiences:      []string{p.TokenAttributes.ServiceAccountTokenAudience},
		BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: who.pod.Name, UID: who.pod.UID},
	}}
	issued, err := nodeauth.Retry(ctx, nodeauth.TokenMayLag, func() (*authenticationv1.TokenRequest, error) {
		return p.accounts.ServiceAccounts(who.pod.Namespace).CreateToken(ctx, who.account.Name, request, metav1.CreateOptions{})
	})
	if err != nil {
		return "", fmt.Errorf("get a token for service account %s/%s: %w", who.pod.Namespace, who.account.Name, err)
	}
	return issued.Status.Token, nil
}

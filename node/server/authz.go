package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	authnv1 "k8s.io/api/authentication/v1"
	authzv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	authzclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/client-go/rest"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
)

type authorizer struct {
	nodeName    string
	alwaysAllow bool
	reviews     authzclient.SubjectAccessReviewInterface // nil without an API server

	allowedTTL, deniedTTL time.Duration
	decisions             *cache.LRUExpireCache // by the hash of the review's spec
}

func newAuthorizer(nodeName string, config kubeletconfig.KubeletAuthorization, api *rest.Config) (*authorizer, error) {
	switch config.Mode {
	case "", kubeletconfig.KubeletAuthorizationModeWebhook, kubeletconfig.KubeletAuthorizationModeAlwaysAllow:
	default:
		return nil, fmt.Errorf("authorization.mode is %q, but must be Webhook or AlwaysAllow", config.Mode)
	}
	a := &authorizer{
		nodeName:    nodeName,
		alwaysAllow: config.Mode == kubeletconfig.KubeletAuthorizationModeAlwaysAllow,
		allowedTTL:  cmp.Or(config.Webhook.CacheAuthorizedTTL.Duration, 5*time.Minute),
		deniedTTL:   cmp.Or(config.Webhook.CacheUnauthorizedTTL.Duration, 30*time.Second),
		decisions:   cache.NewLRUExpireCache(reviewCacheSize),
	}
	if api != nil {
		client, err := authzclient.NewForConfig(api)
		if err != nil {
			return nil, fmt.Errorf("a client for Options.API: %w", err)
		}
		a.reviews = client.SubjectAccessReviews()
	}
	return a, nil
}

// authorize reports whether user has the right. An error means that it can't be told.
func (a *authorizer) authorize(ctx context.Context, user authnv1.UserInfo, need right) (bool, error) {
	if a.alwaysAllow || a.reviews == nil {
		return a.alwaysAllow, nil
	}
	spec := authzv1.SubjectAccessReviewSpec{User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authzv1.ExtraValue{}}
	for key, values := range user.Extra {
		spec.Extra[key] = authzv1.ExtraValue(values)
	}
	var errs []error
	for _, subresource := range need.subresources {
		spec.ResourceAttributes = &authzv1.ResourceAttributes{
			Verb: need.verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: a.nodeName,
		}
		allowed, err := a.review(ctx, spec)
		if allowed {
			return true, nil
		}
		errs = append(errs, err)
	}
	return false, errors.Join(errs...)
}

func (a *authorizer) review(ctx context.Context, spec authzv1.SubjectAccessReviewSpec) (bool, error) {
	encoded, err := json.Marshal(spec)
	if err != nil {
		return false, err
	}
	key := sha256.Sum256(encoded)
	if allowed, ok := a.decisions.Get(key); ok {
		return allowed.(bool), nil
	}
	review, err := retryReview(ctx, func(ctx context.Context) (*authzv1.SubjectAccessReview, error) {
		return a.reviews.Create(ctx, &authzv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
	})
	if err != nil {
		return false, err
	}
	allowed, ttl := review.Status.Allowed && !review.Status.Denied, a.deniedTTL
	if allowed {
		ttl = a.allowedTTL
	}
	// An authorizer that failed might have allowed it.
	if allowed || review.Status.EvaluationError == "" {
		a.decisions.Add(key, allowed, ttl)
	}
	return allowed, nil
}

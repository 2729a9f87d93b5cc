//! What every layer and service here has in common.
//!
//! These are written out because a derive would demand `Clone` and `Debug` of the request and
//! response types, which axum's bodies cannot give.

/// `Clone` and an opaque `Debug` that ask nothing of the type parameters.
macro_rules! unbounded_impls {
    ($name:ident<$($param:ident),*> { $($field:ident),* }) => {
        impl<$($param),*> Clone for $name<$($param),*> {
            fn clone(&self) -> Self {
                Self { $($field: self.$field.clone()),* }
            }
        }

        opaque_debug!($name<$($param),*>);
    };
}

/// A `Debug` that prints only the type's name, so that no request can leak through it.
macro_rules! opaque_debug {
    ($name:ident $(<$($param:ident),*>)?) => {
        impl$(<$($param),*>)? std::fmt::Debug for $name$(<$($param),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

/// `Layer`, `Clone`, `Debug` and accessors for a service with the fields `inner` and `layer`.
///
/// The listed fields hold readiness state. It belongs to one instance, so clones start without it.
/// A layer that clones requests gives a `where`, so that the compiler learns the request's type
/// at `.layer(..)` and can say that it is not `Clone`.
macro_rules! service_impls {
    ($layer:ident => $name:ident<S $(, $param:ident)*> { $($readiness:ident),* } $($bounds:tt)*) => {
        impl<S $(, $param)*> tower::Layer<S> for $layer<$($param),*> $($bounds)* {
            type Service = $name<S $(, $param)*>;

            fn layer(&self, inner: S) -> Self::Service {
                $name { inner, layer: self.clone(), $($readiness: Default::default()),* }
            }
        }

        impl<S: Clone $(, $param)*> Clone for $name<S $(, $param)*> {
            fn clone(&self) -> Self {
                let Self { inner, layer, .. } = self;
                Self { inner: inner.clone(), layer: layer.clone(), $($readiness: Default::default()),* }
            }
        }

        impl<S $(, $param)*> $name<S $(, $param)*> {
            /// The wrapped service.
            pub fn get_ref(&self) -> &S {
                &self.inner
            }

            /// The wrapped service, mutably.
            pub fn get_mut(&mut self) -> &mut S {
                &mut self.inner
            }

            /// Unwraps the service.
            pub fn into_inner(self) -> S {
                self.inner
            }
        }

        opaque_debug!($name<S $(, $param)*>);
    };
}

/// Defines an enum whose variants have stable snake-case names, used in events and reports.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* #[cfg_attr(feature = "serde", serde(rename = $text))] $variant,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The stable snake-case name, as it appears in events and reports.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

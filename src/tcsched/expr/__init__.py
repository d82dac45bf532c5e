"""The intermediate representation: types, expressions, stages, loop trees and statements."""
